<?xml version="1.0" encoding="UTF-8"?>
<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>

  <parent>
    <groupId>dev.podherd</groupId>
    <artifactId>podherd-parent</artifactId>
    <version>0.1.0</version>
  </parent>

  <artifactId>podherd-kyuubi_2.12</artifactId>
  <description>A Kyuubi ApplicationOperation that goes through podherd</description>

  <!-- What Kyuubi 1.12.0 ships. Its Netty is newer than the one that its gRPC asks for. -->
  <dependencyManagement>
    <dependencies>
      <dependency>
        <groupId>io.netty</groupId>
        <artifactId>netty-bom</artifactId>
        <version>4.2.7.Final</version>
        <type>pom</type>
        <scope>import</scope>
      </dependency>
    </dependencies>
  </dependencyManagement>

  <dependencies>
    <dependency>
      <groupId>dev.podherd</groupId>
      <artifactId>podherd-client</artifactId>
      <version>${project.version}</version>
      <exclusions>
        <exclusion>
          <groupId>io.grpc</groupId>
          <artifactId>grpc-netty-shaded</artifactId>
        </exclusion>
      </exclusions>
    </dependency>
    <dependency>
      <groupId>dev.podherd</groupId>
      <artifactId>podherd-kyuubi-stand-ins</artifactId>
      <version>${project.version}</version>
      <scope>provided</scope>
    </dependency>
    <dependency>
      <groupId>io.grpc</groupId>
      <artifactId>grpc-netty</artifactId>
      <scope>provided</scope>
    </dependency>
    <dependency>
      <groupId>org.slf4j</groupId>
      <artifactId>slf4j-api</artifactId>
      <version>1.7.36</version>
      <scope>provided</scope>
    </dependency>
    <dependency>
      <groupId>dev.podherd</groupId>
      <artifactId>podherd-client</artifactId>
      <version>${project.version}</version>
      <type>test-jar</type>
      <scope>test</scope>
      <exclusions>
        <exclusion>
          <groupId>*</groupId>
          <artifactId>*</artifactId>
        </exclusion>
      </exclusions>
    </dependency>
  </dependencies>

  <build>
    <plugins>
      <plugin>
        <groupId>net.alchim31.maven</groupId>
        <artifactId>scala-maven-plugin</artifactId>
      </plugin>
      <!-- One jar to install, with podherd's own classes and nothing else. -->
      <plugin>
        <artifactId>maven-shade-plugin</artifactId>
        <version>3.6.1</version>
        <configuration>
          <createDependencyReducedPom>false</createDependencyReducedPom>
          <artifactSet>
            <includes>
              <include>dev.podherd:podherd-client</include>
              <include>dev.podherd:podherd-stubs</include>
            </includes>
          </artifactSet>
          <filters>
            <filter>
              <artifact>*:*</artifact>
              <excludes>
                <exclude>META-INF/MANIFEST.MF</exclude>
              </excludes>
            </filter>
          </filters>
        </configuration>
        <executions>
          <execution>
            <goals>
              <goal>shade</goal>
            </goals>
          </execution>
        </executions>
      </plugin>
      <!-- Else a second build would shade the shaded jar. -->
      <plugin>
        <artifactId>maven-jar-plugin</artifactId>
        <configuration>
          <forceCreation>true</forceCreation>
        </configuration>
      </plugin>
    </plugins>
  </build>

  <profiles>
    <!-- Runs the *IT tests with only the plug-in's jar and those of a real Kyuubi. -->
    <profile>
      <id>real-kyuubi</id>
      <activation>
        <property>
          <name>env.PODHERD_TEST_KYUUBI_HOME</name>
        </property>
      </activation>
      <build>
        <plugins>
          <plugin>
            <artifactId>maven-failsafe-plugin</artifactId>
            <configuration>
              <classpathDependencyScopeExclude>compile+runtime</classpathDependencyScopeExclude>
              <additionalClasspathElements>
                <element>${env.PODHERD_TEST_KYUUBI_HOME}/jars/*</element>
              </additionalClasspathElements>
              <!-- A manifest's class path takes no wildcard. -->
              <useManifestOnlyJar>false</useManifestOnlyJar>
            </configuration>
          </plugin>
        </plugins>
      </build>
    </profile>
  </profiles>
</project>
